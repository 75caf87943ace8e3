"""Many runners behind one front end, as Ray actors. Imported only with --replicas."""
