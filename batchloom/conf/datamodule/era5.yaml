# ERA5 on pressure levels, in netCDF-4: a file for each year, of (time, level, latitude, longitude).
# With a step every six hours, the input is now and six hours ago, and the target is three days ahead.
defaults: [hdf5, _self_]

train:
  path: ${oc.select:data_dir,data}/era5/*.nc
  concatenate: true
val: 0.1
decode: true
fields:
  x: {path: [z, t], steps: [-1, 0], select: [7, 10]}  # 500 and 850 hPa, of WeatherBench's 13 levels
  y: {path: [z, t], steps: 12, select: [7, 10]}
  land: {path: lsm, static: true}
