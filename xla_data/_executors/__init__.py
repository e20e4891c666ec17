"""Threads, processes and Ray behind one interface, for the loader and for bulk work alike."""
