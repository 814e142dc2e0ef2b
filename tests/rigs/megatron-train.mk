# No registry has Megatron-RL, so this rig is only for those who name a checkout of Megatron-LM.
ifdef RLRUN_TEST_MEGATRON
rigs: .rigs/megatron-train/.installed
endif

# An interpreter that can run train_rl.py and Megatron Bridge. It borrows the packages of $(VENV), but not rlrun.
.rigs/megatron-train/.installed: tests/rigs/megatron-train.mk tests/rigs/megatron-train-requirements.txt | $(INSTALLED)
	rm -rf $(@D)
	$(BIN)/python -m venv --without-pip $(@D)
	$(BIN)/pip --python $(@D)/bin/python install --quiet --no-deps --ignore-requires-python \
		-r tests/rigs/megatron-train-requirements.txt
	realpath $(call packages_of,$(VENV)) >"$$(echo $(call packages_of,$(@D)))/borrowed.pth"
	touch $@
