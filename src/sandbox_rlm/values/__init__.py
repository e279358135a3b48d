"""How values cross. All but host.py run on both sides: standard library only, Python 3.10 or later. See codec.py."""
