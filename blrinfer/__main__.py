"""`python -m blrinfer`, which `accelerate launch -m` and `torchrun -m` start."""

from blrinfer.cli import main

main()
