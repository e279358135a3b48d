"""One suite for every backend. It knows only the public interface, so it also runs against the hosted services."""
