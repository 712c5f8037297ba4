import os

# Tests compile what they name, and reach the threaded paths on any machine.
os.environ["INSITU_CACHE"] = "off"
os.environ.setdefault("INSITU_THREADS", "2")
