rigs: .rigs/agents/.installed

# OpenEnv's server, and TRL for the chat templates that it ships.
.rigs/agents/.installed: tests/rigs/agents.mk tests/rigs/agents-requirements.txt | $(INSTALLED)
	rm -rf $(@D)
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps --no-compile -r tests/rigs/agents-requirements.txt
	touch $@
