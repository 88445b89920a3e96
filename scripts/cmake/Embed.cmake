# Writes the source of embedded_files() (planner/files/embedded.h). Each further argument is a
# path, which is found under its file name, or NAME=PATH.
function(ebbtide_embed source)
  set(entries "")
  foreach(path IN LISTS ARGN)
    get_filename_component(name "${path}" NAME)
    if(path MATCHES "^([^/=]+)=(.*)$")
      set(name "${CMAKE_MATCH_1}")
      set(path "${CMAKE_MATCH_2}")
    endif()
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
    file(READ "${path}" digits HEX)
    string(REGEX REPLACE ".." "\\\\x\\0" escaped "${digits}")
    string(APPEND entries "      {\"${name}\", \"${escaped}\"},\n")
  endforeach()
  file(CONFIGURE OUTPUT "${source}" @ONLY CONTENT [[
#include "planner/files/embedded.h"

const std::map<std::string_view, std::string_view>& ebbtide::planner::embedded_files() {
  static const std::map<std::string_view, std::string_view> files{
@entries@  };
  return files;
}
]])
endfunction()
