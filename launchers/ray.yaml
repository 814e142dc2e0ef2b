# A job on a Ray cluster that is already up, through its Jobs API.
name: ray
retries: 3
