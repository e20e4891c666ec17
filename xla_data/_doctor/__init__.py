"""`xla-data doctor`: checks of a machine, and a trial of the loader on its devices."""
