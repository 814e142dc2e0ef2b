rigs: .rigs/ray/.installed

# An environment with Ray and no rlrun, as a framework's would be.
.rigs/ray/.installed: tests/rigs/ray.mk tests/rigs/ray-requirements.txt | $(INSTALLED)
	rm -rf $(@D)
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps -r tests/rigs/ray-requirements.txt
	touch $@
