"""The method, on tensors only. Read `transforms`, `heads`, `losses` and `oracle` in that order."""
