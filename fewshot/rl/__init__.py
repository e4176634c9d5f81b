"""Reinforcement learning: rollouts, policies, the methods that learn from rewards, and how they train."""
