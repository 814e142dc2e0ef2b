# Clamp eps, group size and KL beta together, on three seeds.
