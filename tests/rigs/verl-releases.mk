rigs: .rigs/verl-releases/.installed

# The other releases that have a key table, and 0.7.0, which has none.
VERL_RELEASES := 0.2.0.post2 0.3.0.post1 0.5.0 0.6.1 0.7.0 0.7.1 0.8.0

.rigs/verl-releases/.installed: tests/rigs/verl-releases.mk | $(INSTALLED)
	rm -rf $(@D)
	for release in $(VERL_RELEASES); do $(call unpack_for_verl,$${release%.post*}) verl==$$release || exit; done
	touch $@
