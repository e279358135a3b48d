"""What host and guest say to each other. No I/O, standard library only, Python 3.10 or later."""
