rigs: .rigs/verl/.installed

# Folders for sys.path, not an environment: torch, transformers and Hydra are those of $(VENV).
.rigs/verl/.installed: tests/rigs/verl.mk tests/rigs/verl-requirements.txt | $(INSTALLED)
	rm -rf $(@D)
	$(call unpack_for_verl,packages) -r tests/rigs/verl-requirements.txt
	$(call unpack_for_verl,0.9.1) $(call pinned,verl)
	$(call unpack_for_verl,0.4.1) $(call pinned,verl-0-4)
	touch $@

unpack_for_verl = $(BIN)/pip install --quiet --no-deps --no-compile --ignore-requires-python --target $(@D)/$(1)
