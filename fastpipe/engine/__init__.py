"""Sample numbers to batches: the budget, the caches, the planner and the threads.

A `Span` of sample numbers is located in rows (`pieces.py`) and planned into the caches
(`planner.py`) as one `Request` for each batch (`requests.py`), which the threads (`workers.py`)
carry out by calls of the native core (`native.py`). `reader.py` joins these for one pass.
"""
