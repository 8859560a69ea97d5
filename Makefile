# Each target makes its own virtual environment. The pin is for development only.
PYTHON ?= python3
TORCH ?= torch==2.13.0

.PHONY: demo quick test test-gpu test-gpu-venv integrations bench finetune picture clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py $(ARGS)

# Leaves out several ranks, the examples, docs, packaging, the state machine and what is marked slow.
quick: .venv-test/ready
	.venv-test/bin/pytest -q -n 2 --dist loadfile -m "not slow" \
		--ignore=tests/distributed --ignore=tests/project \
		--ignore-glob='*/test_state_machine*' $(ARGS)

# A file stays on one worker, as the cases on several ranks share their launches.
test: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/pytest -q -n 2 --dist loadfile $(ARGS)

# The cases of tests/device on a GPU, then benchmarks. If $(PYTHON) has torch, that is all it needs.
test-gpu:
	@if $(PYTHON) -c "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))"; \
		then $(PYTHON) -m tests.device $(ARGS); else $(MAKE) test-gpu-venv; fi

# The same in an environment of its own, for a $(PYTHON) whose torch will not do.
test-gpu-venv: .venv-gpu/ready
	.venv-gpu/bin/python -m tests.device $(ARGS)

# Short loops with other packages, at the versions in integrations/requirements.txt.
integrations: .venv-integrations/ready
	.venv-integrations/bin/pytest -q integrations $(ARGS)

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

# Downloads distilbert/distilgpt2.
finetune: .venv-examples/ready
	.venv-examples/bin/pytest -q -m download tests/project/test_examples.py

picture: .venv-examples/ready
	.venv-examples/bin/python -m benchmarks.picture docs/curves.png

clean:
	rm -rf .venv-*

.venv-demo/ready: PACKAGES = -e . charset-normalizer numpy
.venv-test/ready: PACKAGES = -e ".[test]"
.venv-gpu/ready: PACKAGES = numpy scikit-learn torchdata
.venv-bench/ready: PACKAGES = -e ".[bench]"
.venv-examples/ready: PACKAGES = -e ".[examples]" pytest
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q "$(TORCH)" $(PACKAGES)
	touch $@

.venv-integrations/ready: integrations/requirements.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install -q "$(TORCH)"
	$(@D)/bin/pip install -q --no-deps -r $<
	touch $@
