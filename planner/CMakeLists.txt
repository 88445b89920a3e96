find_package(Boost 1.74 REQUIRED CONFIG)
find_package(TBB 2021 REQUIRED CONFIG)

ebbtide_add_layer(ebbtide_planner
  bytes.cpp graph.cpp plan_check.cpp planner.cpp simulator.cpp
  search/history.cpp search/link_calendar.cpp search/local_search.cpp search/lowering.cpp
  search/min_cut.cpp search/moves.cpp search/schedule.cpp search/timeline.cpp)
# GCC sees uninitialised reads in Boost.Graph's edge iterator that are not there.
set_source_files_properties(search/min_cut.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
target_link_libraries(ebbtide_planner PUBLIC Boost::headers PRIVATE TBB::tbb)
