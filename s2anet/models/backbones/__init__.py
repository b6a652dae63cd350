"""Backbones: a pruned ResNet, and a wrapper for timm models."""
