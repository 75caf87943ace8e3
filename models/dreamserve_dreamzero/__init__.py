"""NVIDIA's DreamZero as a dreamserve model family. Holds weights, never sessions."""
