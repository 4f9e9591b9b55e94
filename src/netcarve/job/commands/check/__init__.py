"""netcarve doctor --check: proves a device, offline.

`gradients`, `searches`, `memory` and `steps` hold the checks, and `running` runs them and writes the report.
"""
