"""Programs that run inside the sandbox. They travel as text, and use only the standard library of Python 3.8."""
