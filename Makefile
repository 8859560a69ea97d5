# Each target makes its own virtual environment. The pin is for development only.
PYTHON ?= python3
TORCH ?= torch==2.13.0

.PHONY: demo test bench finetune picture clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py $(ARGS)

test: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/pytest -q -n 2 --dist loadfile $(ARGS)

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

# Downloads distilbert/distilgpt2.
finetune: .venv-examples/ready
	.venv-examples/bin/pytest -q -m download tests/project/test_examples.py

picture: .venv-examples/ready
	.venv-examples/bin/python -m benchmarks.picture docs/curves.png

clean:
	rm -rf .venv-*

.venv-demo/ready: PACKAGES = -e . numpy
.venv-test/ready: PACKAGES = -e ".[test]"
.venv-bench/ready: PACKAGES = -e ".[bench]"
.venv-examples/ready: PACKAGES = -e ".[examples]" pytest
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q "$(TORCH)" $(PACKAGES)
	touch $@
