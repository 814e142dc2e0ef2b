# slime is in no registry. Its tests train only where RLRUN_TEST_SLIME names a checkout.
ifdef RLRUN_TEST_SLIME
rigs: .rigs/slime/.installed
endif

# A folder for sys.path, over the SkyRL rig's interpreter.
.rigs/slime/.installed: tests/rigs/slime.mk tests/rigs/slime-requirements.txt | .rigs/skyrl/.installed
	rm -rf $(@D)
	$(SKYRL_PIP) --target $(@D) -r tests/rigs/slime-requirements.txt
	touch $@
