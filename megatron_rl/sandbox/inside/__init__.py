"""Programs that run inside the sandbox. They are passed as text, and use only the standard library of Python 3.8.

They start anew for each response, so they import little: `typing`, `pathlib` and `platform` would add to every grade.
"""
