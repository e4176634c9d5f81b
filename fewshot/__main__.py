"""`python -m fewshot`, which is also what `torchrun -m fewshot` runs."""

from fewshot.cli import main

main()
