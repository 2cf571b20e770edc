"""Trains a GPT-2 for Python, from raw files to HumanEval, as Hugging Face's CodeParrot project does.

Its commands clean the files, train a tokenizer and make a new model. Completions are scored by pass@k (Chen et al.,
2021, "Evaluating Large Language Models Trained on Code"), and are only ever run in a sandbox.
"""
