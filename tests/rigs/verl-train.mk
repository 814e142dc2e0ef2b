rigs: .rigs/verl-train/.installed

# An interpreter that can train with verl. It borrows the other rigs' packages and those of $(VENV), but not rlrun.
.rigs/verl-train/.installed: tests/rigs/verl-train.mk tests/rigs/verl-train-requirements.txt \
		| .rigs/verl/.installed .rigs/ray/.installed
	rm -rf $(@D)
	$(BIN)/python -m venv --without-pip $(@D)
	$(BIN)/pip --python $(@D)/bin/python install --quiet --no-deps -r tests/rigs/verl-train-requirements.txt
	realpath $(call packages_of,.rigs/ray) .rigs/verl/0.9.1 .rigs/verl/packages $(call packages_of,$(VENV)) \
		>"$$(echo $(call packages_of,$(@D)))/borrowed.pth"
	touch $@
