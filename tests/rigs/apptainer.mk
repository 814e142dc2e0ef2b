rigs: .rigs/apptainer/.installed

.rigs/apptainer/.installed: tests/rigs/apptainer.mk
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge apptainer=1.4.5
	touch $@
