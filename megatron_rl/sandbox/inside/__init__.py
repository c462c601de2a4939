"""Programs that run inside the sandbox. They are passed as text, and use only the standard library of Python 3.8."""
