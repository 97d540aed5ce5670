"""Sample numbers to batches: the budget, the caches, the planner and the threads.

The order comes first, and the caches serve it. The planner (`planner.py`) turns the coming batches
into `Request`s (`requests.py`), which the threads (`workers.py`) carry out. `reader.py` joins these
for one pass.
"""
