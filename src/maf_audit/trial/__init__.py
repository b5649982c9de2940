"""Trying a policy with no agent, through the decision that the gate makes."""
