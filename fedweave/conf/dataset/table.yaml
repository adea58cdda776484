name: table
path: null           # a CSV or Parquet file, or a folder with a file for each site
train_limit: null
test_limit: null
test_share: 0.2      # set aside if the source has no test rows
label_column: null   # what to predict: a column, or [several,columns]
client_column: null
split_column: null
group_column: null   # names each row's subject; null looks for one such as patient
types: null          # how to read a column, as in {zip:category}
missing: null        # a column's own codes for a missing value, as in {age:999,pain:98|99}
min_subjects: 5      # a category is rare, and stays unnamed, unless a site has so many with it
exact_names: null    # whether Cat and cat are two names
encoding: null       # of a CSV file; null detects it
ignore: null         # columns that are no features
