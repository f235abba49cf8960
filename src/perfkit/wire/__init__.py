"""KServe v2 on the wire: codecs and connections without I/O, their drivers, the control plane."""
