"""Every inference that can change what is trained, read or saved.

The core handles facts. Where torch or the loop gives it none, it asks here, and each answer states
its question, its evidence, and what a wrong answer costs. The best guess is one replaced by a fact.
"""
