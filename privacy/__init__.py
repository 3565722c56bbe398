"""The release gate and its parts: plan, accounting, sampling, clipping, noise and ledger."""
