"""What runs between a module and its kernels: a flat program, its passes, plans and replay."""
