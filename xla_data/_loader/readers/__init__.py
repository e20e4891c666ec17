"""How each kind of dataset turns a task into a batch. Readers run in the workers."""
