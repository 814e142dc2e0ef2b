rigs: .rigs/megatron/.installed

# Megatron declares Python 3.12, but its parser also runs on 3.11: see megatron_parser.py.
.rigs/megatron/.installed: tests/rigs/megatron.mk | $(INSTALLED)
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --target $(@D) --only-binary=:all: --python-version 3.12 \
		--ignore-requires-python $(call pinned,megatron)
	touch $@
