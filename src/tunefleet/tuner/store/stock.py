"""How TVM's own tuners store their results."""

# The two files of a MetaSchedule JSONDatabase.
WORKLOADS, RECORDS = "database_workload.json", "database_tuning_record.json"
FAILED_S = 1e9  # a failure is stored as a time this long, or longer
