"""Lets `python -m dynamiccl` stand in for the `dynamiccl` command."""

from dynamiccl.cli import main

raise SystemExit(main())
