"""CodeParrot: a GPT-2 for Python, from raw files to HumanEval."""
