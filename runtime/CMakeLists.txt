find_package(Boost 1.74 REQUIRED CONFIG)
find_package(Threads REQUIRED)

ebbtide_add_layer(ebbtide_runtime
  execute/budget_keeper.cpp execute/coasting.cpp transfer/cpu_transfer.cpp engine.cpp execute/follower.cpp transfer/host_memory.cpp
  transfer/host_pool.cpp plans/navigator.cpp execute/online_policy.cpp plans/plan_cache.cpp plans/plan_source.cpp record/recorder.cpp values/residency.cpp
  plans/warm_times.cpp execute/write_guard.cpp)
target_link_libraries(ebbtide_runtime PUBLIC ebbtide_planner Boost::headers Threads::Threads)
