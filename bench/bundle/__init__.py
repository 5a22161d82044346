"""The parts of run.py. Only machine, weights and peers import torch, each in its own process."""
