rigs: .rigs/skyrl-releases/.installed

# The other release that has a key table, and two that have none. They run in the environment of skyrl.mk.
SKYRL_RELEASES := 0.2.0 0.3.0 0.5.0

.rigs/skyrl-releases/.installed: tests/rigs/skyrl-releases.mk | $(INSTALLED)
	rm -rf $(@D)
	for release in $(SKYRL_RELEASES); do $(call unpack_for_verl,$$release) skyrl==$$release || exit; done
	touch $@
