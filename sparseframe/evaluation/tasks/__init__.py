"""What a task implements, the built-in tasks, and the choice of one."""
