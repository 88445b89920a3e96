find_package(Boost 1.74 REQUIRED CONFIG)
find_package(Threads REQUIRED)

ebbtide_add_layer(ebbtide_runtime
  budget_keeper.cpp coasting.cpp cpu_transfer.cpp engine.cpp follower.cpp host_memory.cpp
  host_pool.cpp navigator.cpp online_policy.cpp plan_cache.cpp plan_source.cpp recorder.cpp residency.cpp
  warm_times.cpp write_guard.cpp)
target_link_libraries(ebbtide_runtime PUBLIC ebbtide_planner Boost::headers Threads::Threads)
