import torch

# On a busy machine, threads that spin at a barrier make tiny operations very slow.
torch.set_num_threads(1)
