find_package(TBB REQUIRED CONFIG)

foreach(program planning_time small_problems)
  add_executable(${program} ${program}.cpp)
  ebbtide_configure(${program})
  target_link_libraries(${program} PRIVATE ebbtide_planner TBB::tbb)
endforeach()
