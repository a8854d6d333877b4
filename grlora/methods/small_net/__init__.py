"""Methods that train a small net from scratch, and are told the task at test time."""
