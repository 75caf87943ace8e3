"""Many runners behind one front end, as Ray actors. Ray is imported only with --replicas."""
