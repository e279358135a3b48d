"""Through unmodified DSPy. CI runs these on each supported release, and with another Python as the guest."""
