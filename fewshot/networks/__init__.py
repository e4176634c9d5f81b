"""Backbones. Each is an ordinary `nn.Module` with a `features` attribute: the size of its last hidden layer."""
