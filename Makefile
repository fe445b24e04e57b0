PYTHON ?= python3
BIN := .venv/bin
PACKAGES := $(filter-out tracelake,$(patsubst %/py.typed,%,$(wildcard */py.typed)))
NEWEST_RUN := SELECT arg_max(run_id, started_at) FROM runs WHERE run_id LIKE 'quickstart-%'
REFUSAL := SELECT 'refused' AS outcome FROM releases WHERE NOT granted AND time > (SELECT max(started_at) FROM runs)
# These start no broker, container or browser, and train no run.
QUICK := core stream ingest/test_formats.py ingest/test_recorder.py lakehouse/test_query.py sandbox/test_gate.py \
	policy/test_chat.py policy/test_tool_calls.py environments/test_access_policy.py rollout/test_driving.py \
	rollout/test_episode.py fleet/test_router.py replay/test_sampler.py learner/test_batches.py training/test_config.py
# Without bytecode, every process that the tests start would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo fix check quick test pytest lint install system

demo: install
	$(BIN)/tracelake run quickstart
	@# A refusal, with its reasons, is as good an end to the demo as a release. An error is not.
	$(BIN)/tracelake release "$$($(BIN)/tracelake sql --csv "$(NEWEST_RUN)" | tail -n 1)" \
		|| $(BIN)/tracelake sql --csv "$(REFUSAL)" | grep -q ^refused
	@printf '\nTo put tracelake on your PATH: source .venv/bin/activate\ndocs/tutorial.md goes on from here.\n'

# The pilot's policy works on a copy of the sample folder, and its diff is printed.
fix: install
	@mkdir -p build && $(BIN)/tracelake scope sign examples/pilot/scope.toml --hours 1 > build/scope.json
	@$(BIN)/tracelake harness examples/pilot/rl --unreleased --scope build/scope.json --folder examples/pilot/nginx \
		--check "nginx -e stderr -p /workspace -c nginx.conf -t" \
		--task "The nginx site shop.example must not list the contents of folders. You may change only sites/*."

check:
	$(MAKE) --no-print-directory --jobs=2 quick lint

quick: install
	$(BIN)/pytest $(addprefix tests/,$(QUICK)) -k "not kafka and not kill"

test:
	@sh .ci/install-system-packages --check
	$(MAKE) --no-print-directory --jobs=2 pytest lint

pytest: install system
	@# Once, or in a new environment each test process would compile the large libraries at the same time.
	cd tests/support && ../../$(BIN)/python -c "import preloaded"
	$(BIN)/pytest --numprocesses 3 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed/tracelake && cp -p tracelake/__init__.py build/typed/tracelake
	for package in $(PACKAGES); do ln -sfn ../../../$$package build/typed/tracelake/$$package; done
	MYPYPATH=build/typed $(BIN)/mypy --strict -p tracelake
	cd build/typed && ../../$(BIN)/lint-imports ../../pyproject.toml

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || sh .ci/create-venv $(PYTHON)
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[learn,wandb,dev]'
	@# The tests use only its client. Its web pages need other versions of several libraries.
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --no-deps openenv
	touch $@

# The tests use a real Kafka broker, S3 server and browser, real jails, and a real nginx and sshd inside them.
system:
	sh .ci/install-system-packages
